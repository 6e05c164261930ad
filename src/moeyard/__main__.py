from moeyard.cli.main import main

main()

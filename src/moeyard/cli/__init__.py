"""The `moeyard` command."""

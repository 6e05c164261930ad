"""Checks that run on a user's machine as well as in the test suite."""

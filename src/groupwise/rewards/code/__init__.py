"""The code_tests reward: a reply's code against its row's tests."""

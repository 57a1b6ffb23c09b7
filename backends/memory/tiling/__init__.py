"""Runs the stretches around a program's peak in pieces, so that it fits a budget."""

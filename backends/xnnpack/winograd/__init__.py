"""Convolutions with fewer or faster multiplications, written into a finished delegate."""

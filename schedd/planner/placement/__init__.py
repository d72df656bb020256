"""Fitting one request into given free resources."""

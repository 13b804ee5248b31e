"""Applies the log to views and to custom projections."""

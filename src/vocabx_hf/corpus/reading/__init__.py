"""Turning files, folders and data sets into rows."""

"""Recurrent layers of any cell."""

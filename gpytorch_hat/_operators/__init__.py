"""Linear operators that stay exact whatever linear_operator's settings are."""

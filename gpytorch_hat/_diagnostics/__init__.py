"""Ways to tell a good fit from a bad one, for any ``ExactGP``."""

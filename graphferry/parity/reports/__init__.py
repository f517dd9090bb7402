"""What a check found, as text, JSON and a web page."""

"""Text and HTML for people: descriptions, progress bars and pages."""

"""The plain data that every part of shoal speaks. No behaviour beyond checking itself."""

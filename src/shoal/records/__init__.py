"""Plain data types that all parts of shoal share. Their only behaviour is validation."""

"""What a capture took as fixed, and the checks that it still holds."""

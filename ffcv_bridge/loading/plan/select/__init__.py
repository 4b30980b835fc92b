"""The third pass: decides which steps are compiled. No other pass does."""

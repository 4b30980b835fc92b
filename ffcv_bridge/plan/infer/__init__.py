"""The second pass: works out the form of every value, and the conversions between steps."""

"""Helpers and datasets that the tests share."""

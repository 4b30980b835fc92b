"""The second pass: works out the sample spec of every value, and adds conversions between steps.

Each step gets the action that would run it in its own library, even if it will be compiled later.
"""

"""Seeded programs of kvq ops, with inputs for them and the reference's verdict on their results.

A program has layers, which own caches, and steps, which each act on one layer. A step draws its
choices once, and then fresh inputs for each run. Every draw is from the `random.Random` passed in.
"""

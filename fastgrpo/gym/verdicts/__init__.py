"""Our own verdict on each task's answers. It runs in the worker processes only.

A rule takes an answer and its Problem and says whether the answer is right. It may raise ValueError for
text that is no answer of that kind at all.
"""

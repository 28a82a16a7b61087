"""`make bench`: fastgrpo and its peers, in turn, on the same work."""

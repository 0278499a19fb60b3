"""Views of a search. Each reads only the state directory, so all work on any backend and at any stage."""

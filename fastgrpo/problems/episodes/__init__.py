"""What answers the model between its turns: tools, TRL's environments and text games. Nothing here knows tokens."""

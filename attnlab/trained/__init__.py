"""A trained model on text, and how it is loaded. Analyses and commands are functions of it."""

"""From a conversation to the text and tokens of a prompt."""

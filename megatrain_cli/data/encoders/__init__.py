"""From a checked row to token ids and labels."""

"""The formats of a row: chat, Alpaca, prompt and completion, preference pair and so on."""

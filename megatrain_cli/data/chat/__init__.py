"""Chats, chat templates, and which part of a rendered chat is trained."""

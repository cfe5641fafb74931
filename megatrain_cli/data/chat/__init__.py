"""Chats, chat templates, and which part of a rendered chat is trained.

A row's `turns` become checked `messages`. `rendering` makes the texts to train, asking `assistant_turns` where each
answer is. That goes by the `template_probe`, which learns what a `template` does from made-up chats.
"""

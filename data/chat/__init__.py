"""Chats: the forms that they are stored in, their templates, and which of their tokens are trained."""

"""This package fine-tunes models whose decoder writes a text for what their encoder has read or heard."""

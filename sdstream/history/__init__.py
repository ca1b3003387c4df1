"""Running figures for each card, shop or user, which become ordinary features."""

"""What the text recipes share: tokenised data, passes without padding, and prediction."""

"""From vectors back to text, and what that text is worth: vec2text, overlap scores and the judge."""

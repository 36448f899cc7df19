"""What a target lacks is rewritten in terms of what it has."""

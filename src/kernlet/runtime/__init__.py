"""Plans, and what runs one on a device: sizes, temporaries, stages and trials."""

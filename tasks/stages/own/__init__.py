"""The stages that differ where the user's own script, recipe or program has done the lowering."""

"""`lower`, the recipe, and the stages that they share."""

"""What an RL trainer lends the train loop: where its data stands, and how its steps are counted."""

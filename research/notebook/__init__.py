"""What only a notebook needs: engines that train together."""

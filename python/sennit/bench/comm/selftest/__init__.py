"""`sennit bench comm --report`: one run that tests and times every collective on a user's own machine."""

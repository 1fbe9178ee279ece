"""The one place that turns Gymnasium spaces into the arrays that the rest of Recall uses."""

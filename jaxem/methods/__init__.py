"""Methods that maximise the objective. Each defines `init` and `step`; `fit` runs the loop."""

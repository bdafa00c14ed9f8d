"""The factor analyser family."""

"""The APIs: one file for each dialect, beside what several of them share."""

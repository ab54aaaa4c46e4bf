"""SimCLR and SwAV. The encoder is frozen after training, and a new classifier is fitted in each episode."""

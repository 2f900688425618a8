"""What chance adds: fixation and the long run of finite populations, α-rank, and the spread of learners."""

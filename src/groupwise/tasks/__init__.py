"""The maths tasks. Each is one file with its rows, its prompt and its marking."""

from groupwise.tasks.architect import Architect
from groupwise.tasks.finalization import Finalization
from groupwise.tasks.programming import Programming
from groupwise.tasks.solution import Solution
from groupwise.tasks.task import Task
from groupwise.tasks.test_programming import TestProgramming
from groupwise.tasks.tutor import Tutor

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Solution, Finalization, Programming, Tutor, TestProgramming, Architect)
}

"""The containers that samples travel in."""

from shardforge.structures.element import BaseDataElement
from shardforge.structures.graphs import Graph, GraphBatch
from shardforge.structures.instances import InstanceData
from shardforge.structures.masks import RunLengthMasks
from shardforge.structures.sample import DataSample
from shardforge.structures.tensors import to_tensor

__all__ = ["BaseDataElement", "DataSample", "Graph", "GraphBatch", "InstanceData", "RunLengthMasks", "to_tensor"]

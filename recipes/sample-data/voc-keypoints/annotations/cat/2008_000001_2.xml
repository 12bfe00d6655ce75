<annotation>
  <image>2008_000001</image>
  <visible_bounds xmin="67.25" ymin="1.66" width="58.01" height="58.16"/>
  <keypoints>
    <keypoint name="corner_2" visible="1" x="100.7" y="20.93"/>
    <keypoint name="corner_4" visible="1" x="110.63" y="29.43"/>
    <keypoint name="corner_9" visible="1" x="84.11" y="24.05"/>
    <keypoint name="corner_5" visible="1" x="111.55" y="39.32"/>
    <keypoint name="corner_7" visible="1" x="87.64" y="43.95"/>
    <keypoint name="corner_6" visible="1" x="99.91" y="47.36"/>
    <keypoint name="corner_3" visible="1" x="111.72" y="19.56"/>
  </keypoints>
</annotation>

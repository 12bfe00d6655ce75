<annotation>
  <image>2008_000000</image>
  <visible_bounds xmin="3.21" ymin="0.25" width="58.47" height="59.04"/>
  <keypoints>
    <keypoint name="corner_7" visible="1" x="34.14" y="34.12"/>
    <keypoint name="corner_8" visible="1" x="36.56" y="47.05"/>
    <keypoint name="corner_3" visible="1" x="36.12" y="25.77"/>
    <keypoint name="corner_2" visible="1" x="35.6" y="14.66"/>
    <keypoint name="corner_1" visible="1" x="27.31" y="26.36"/>
    <keypoint name="corner_5" visible="1" x="43.76" y="28.94"/>
    <keypoint name="corner_9" visible="1" x="26.94" y="33.16"/>
    <keypoint name="corner_4" visible="1" x="48.91" y="20.16"/>
    <keypoint name="corner_0" visible="1" x="15.81" y="30.1"/>
  </keypoints>
</annotation>

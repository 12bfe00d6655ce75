<annotation>
  <image>2008_000005</image>
  <visible_bounds xmin="0.83" ymin="2.18" width="60.89" height="59.12"/>
  <keypoints>
    <keypoint name="corner_0" visible="1" x="15.24" y="27.83"/>
    <keypoint name="corner_6" visible="1" x="45.11" y="45.34"/>
    <keypoint name="corner_9" visible="1" x="25.18" y="32.49"/>
    <keypoint name="corner_7" visible="1" x="32.94" y="35.39"/>
    <keypoint name="corner_5" visible="1" x="45.28" y="35.94"/>
    <keypoint name="corner_2" visible="1" x="38.14" y="15.61"/>
    <keypoint name="corner_1" visible="1" x="26.57" y="28.78"/>
    <keypoint name="corner_4" visible="1" x="51.86" y="25.81"/>
    <keypoint name="corner_8" visible="1" x="30.79" y="47.12"/>
  </keypoints>
</annotation>

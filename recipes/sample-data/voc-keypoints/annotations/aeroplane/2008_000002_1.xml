<annotation>
  <image>2008_000002</image>
  <visible_bounds xmin="0.46" ymin="1.25" width="59.37" height="59.18"/>
  <keypoints>
    <keypoint name="corner_6" visible="1" x="48.55" y="38.26"/>
    <keypoint name="corner_0" visible="1" x="15.83" y="35.14"/>
    <keypoint name="corner_4" visible="1" x="45.03" y="18.26"/>
    <keypoint name="corner_1" visible="1" x="24.81" y="28.5"/>
    <keypoint name="corner_9" visible="1" x="23.29" y="35.9"/>
    <keypoint name="corner_8" visible="1" x="36.06" y="45.6"/>
    <keypoint name="corner_2" visible="1" x="31.5" y="13.87"/>
    <keypoint name="corner_7" visible="1" x="34.32" y="33.81"/>
  </keypoints>
</annotation>

"""The data of the dashboard's plots, which `static/plots.js` draws."""
